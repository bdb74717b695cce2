import os
import subprocess
import sys

SCRIPT = """
import jax, numpy as np
import jaxbellman as jb
from jaxbellman.solvers import hardware

mdp = jb.problems.open_grid(3, 4, 0.2)
policies, gammas = jb.policies.dirichlet(mdp, 24), [0.5, 0.99]
alone = jb.evaluate(mdp, policies, gammas)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
jax.config.update("jax_enable_x64", True)

def check(result):
    np.testing.assert_allclose(result.values, alone.values, rtol=1e-12)

for spec in (jax.P("batch"), jax.P(None, "batch")):
    check(jb.evaluate(mdp, jax.device_put(policies, jax.NamedSharding(mesh, spec)), gammas))
sharded = jax.device_put(policies, jax.NamedSharding(mesh, jax.P("batch")))
per_shard = jax.shard_map(
    lambda part: jb.evaluate(mdp, part, gammas),
    mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"), check_vma=False,
)
check(jax.jit(per_shard)(sharded))

# As on GPUs, where each shard of the values stays on the device that made it.
hardware.CPU = hardware.GPU
result = jb.evaluate(jb.problems.open_grid(3, 4, 0.2), sharded, gammas)
check(result)
assert len(result.values.devices()) == 4
"""


def test_four_devices_give_the_same_values_as_one():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, env=environment)
