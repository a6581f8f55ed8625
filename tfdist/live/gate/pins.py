from tfdist.store.served import Pins as Pins  # MOVED
