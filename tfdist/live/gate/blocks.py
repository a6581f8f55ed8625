from tfdist.live.gate.gate import BlockMerger as BlockMerger  # MOVED
