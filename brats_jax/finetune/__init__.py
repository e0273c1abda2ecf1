"""The `finetune` command: adapts a trained model to new cases."""
