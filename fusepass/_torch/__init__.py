"""Every patch of torch and every version difference. All are inert for other backends."""
