from tfdist.config.writing import PythonValue as PythonValue  # MOVED
from tfdist.config.writing import is_local_name as is_local_name  # MOVED
