from launchers.summaries import print_analysis as print_analysis
from launchers.summaries import print_evaluation as print_evaluation
