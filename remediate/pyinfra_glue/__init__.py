"""Our operations, SSH, and every use of pyinfra's insides."""
