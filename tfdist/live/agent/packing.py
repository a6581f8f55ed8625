from tfdist.live.agent.outbox import encode_packet as encode_packet  # MOVED
