"""Boxes and masks that are kept beside a folder's images: COCO JSON, YOLO text and mask images."""
