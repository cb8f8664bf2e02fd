"""From images and a few labels to an exported classifier, with the evidence."""
