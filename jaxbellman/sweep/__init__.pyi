from .report import write_report as write_report
from .results import Results as Results
from .results import load_results as load_results
from .runner import run as run
