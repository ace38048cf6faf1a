_target_: shardtrain.models.gpt2.GPT2
num_layers: 4
num_heads: 4
width: 128
context_length: 256
vocab_size: null  # the tokenizer's
dropout: 0.0
pretrained: null  # a Hugging Face name or folder; it replaces all of the above but dropout
revision: null  # a branch, tag or commit of that name on the Hub
allow_unused: false  # true leaves out its tensors that its config has no place for
router_loss: null  # the weight of the balance loss in a mixture of experts; null follows the checkpoint
router_bias_rate: null  # how far a step moves its routers' biases; null moves them only from random weights
quantize: null  # nf4 stores the frozen weights of a LoRA run in 4 bits
