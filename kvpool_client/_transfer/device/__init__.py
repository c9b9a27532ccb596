"""The native and portable paths, which move blocks that lie in an accelerator's memory."""
