//! Other tools' traces, read into timelines.
