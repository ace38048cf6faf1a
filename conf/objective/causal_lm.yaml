_target_: shardtrain.objectives.built_in.CausalLM
