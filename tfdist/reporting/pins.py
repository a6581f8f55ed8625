from tfdist.live.gate.messages import describe_pin as describe_pin  # MOVED
