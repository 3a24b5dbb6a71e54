"""What `MetaPrompter` needs of a Hugging Face masked language model. It never imports one."""
