"""The back ends that run the circuit gate by gate, on a quantum toolchain's simulator."""
