"""The version of tf_ssl."""

VERSION = "0.1.0"
