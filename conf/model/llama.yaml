_target_: shardtrain.models.llama.Llama
num_layers: 4
num_heads: 4
num_kv_heads: null  # as many as num_heads
width: 128
mlp_width: null  # 8/3 of width, rounded up to a multiple of 64
context_length: 256
vocab_size: null  # the tokenizer's
dropout: 0.0
rope_theta: 10000.0
norm_eps: 1.0e-5
tie_embeddings: false
pad_token_id: null  # this token's embedding gets no gradient from the input
num_experts: 0  # above 0, each MLP is a mixture of that many, each mlp_width wide
experts_per_token: 2
pretrained: null  # a Hugging Face name or folder; it replaces all of the above but dropout
revision: null  # a branch, tag or commit of that name on the Hub
allow_unused: false  # true leaves out its tensors that its config has no place for
router_loss: null  # the weight of the balance loss in a mixture of experts; null follows the checkpoint
router_bias_rate: null  # how far a step moves its routers' biases; null moves them only from random weights
quantize: null  # nf4 stores the frozen weights of a LoRA run in 4 bits
