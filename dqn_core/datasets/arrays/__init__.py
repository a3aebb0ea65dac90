"""Files of named arrays: `.npz`, HDF5 and MATLAB's `.mat`."""
