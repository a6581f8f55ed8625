"""Networks, the acting graph that is traced from them, and the engines that run that graph."""
