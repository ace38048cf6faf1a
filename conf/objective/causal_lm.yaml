_target_: shardtrain.tasks.causal_lm.CausalLM
