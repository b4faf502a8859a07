"""The rlkit interface: buffers fed single steps or whole paths. Private."""
