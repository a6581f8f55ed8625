from tfdist.envs.pool import MadeEnvs as MadeEnvs  # MOVED
