"""Reading Keras models without TensorFlow."""
