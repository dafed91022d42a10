"""What hushgrad needs of torch beyond its usual functions: private names, devices, precision, generators, trees."""
