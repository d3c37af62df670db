"""Images in folders, TFRecords and idx files, and the pipeline that decodes them."""
