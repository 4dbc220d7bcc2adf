"""The places where an agent meets the world. Each is one module or folder, with a subclass of `base.Boundary`."""
