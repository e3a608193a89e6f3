"""What `infermux bench` and `infermux compare` are made of. It sees engines only through the protocols."""
