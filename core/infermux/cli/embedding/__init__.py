"""`infermux embed` and `infermux rerank`"""
