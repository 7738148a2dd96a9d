# Tiny class-to-image FlexAR with random weights. The layout is reconstructed from the reference code.
# On purpose it turns on options the real file may or may not use: biases, LayerNorm, qk-norm, qk_scale, a head norm.
model:
  meta_model:
    _target_: l3m.model.meta_models.InSeriesMetaModels
    models:
      ar_image_model:
        _target_: l3m.model.meta_models.MetaModel
        preprocessor:
          _target_: flextok_ar.model.preprocessors.ARImageEmbedPreprocessor
          token_grid_size: [16, 1]
          codebook_size: 97
          embed_dim: 32
          pos_embed_type: absolute
          num_classes: 10
          cond_dropout_prob: 0.1
        trunk:
          _target_: l3m.model.trunks.transformer.Transformer
          read_key: input_embeddings
          write_key: output_embeddings
          embed_dim: ${..preprocessor.embed_dim}
          num_blocks: 2
          use_bias: true
          post_trunk_norm: true
          norm_layer:
            _target_: l3m.model.layers.normalization.LayerNormFP32
            _partial_: true
          ffn_target:
            _target_: l3m.model.layers.ffn.SwiGLUFFN
            _partial_: true
            multiple_of: 16
          attn_target:
            _target_: l3m.model.layers.attention.EfficientAttention
            _partial_: true
            dim: ${model.meta_model.models.ar_image_model.preprocessor.embed_dim}
            num_heads: 2
            qkv_bias: true
            qk_scale: 0.5
            is_causal: true
            qk_norm:
              _target_: l3m.model.layers.normalization.RMSNorm
              _partial_: true
        head:
          _target_: l3m.model.heads.classifier.LinearClassifier
          read_key: output_embeddings
          write_key: logits
          in_features: 32
          out_features: 97
          use_layernorm: true
          use_bias: true
generation:
  model_type: ar_label_to_image_model
  sample: true
  temperature: 1.0
  top_k: 0
  top_p: 0.0
  cfg_factor: 1.5
  num_keep_tokens: 16
  num_samples: 1
  timesteps: 25
  tokenizer_cfg_factor: 7.5
  tokenizer_perform_norm_guidance: true
