from gps_metrics.engine.executors.passes import plain_logits as plain_logits  # MOVED
