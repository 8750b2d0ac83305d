from gps_metrics.engine.generation.batch import Decoding as Decoding  # MOVED
