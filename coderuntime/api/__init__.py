"""What an application calls: `Runtime`, `Session`, their async forms and conversations."""
