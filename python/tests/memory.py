def sharing(tensors):
    """For each pair, whether the two have one storage."""
    return [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors] for b in tensors]
