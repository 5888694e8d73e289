"""The private name through which DataParallel copies each module."""

REPLICATE = "_replicate_for_data_parallel"
