"""What the features cost that the side-by-side table leaves out."""
