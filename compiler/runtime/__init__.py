"""Running compiled models. Nothing here imports TVM's compiler."""
