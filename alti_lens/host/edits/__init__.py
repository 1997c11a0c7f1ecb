"""Follow what users' hooks and metrics do to an activation."""
