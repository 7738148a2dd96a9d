# Tiny text-to-image FlexAR with random weights. The layout is reconstructed from the reference code.
# It has no image_tokenizer entry and names no text encoder; expected.safetensors holds the encoder's output.
constants:
  embed_dim: 48
  num_heads: 3
  codebook_size: 97
model:
  meta_model:
    _target_: l3m.model.meta_models.InSeriesMetaModels
    models:
      text_encoder:
        _target_: flextok_ar.model.text_encoder.T5EmbedderWithMLP
        t5_embedder:
          _target_: flextok_ar.model.text_encoder.T5Embedder
          read_key: text
          text_embeddings_write_key: text_embeddings
          text_embeddings_mask_write_key: text_embeddings_mask
          hf_hub_path: null
          encoder_seqlen_max: 16
          decoder_seqlen: 16
          cond_dropout_p: 0.1
        mlp:
          _target_: flextok_ar.model.text_encoder.TextToEmbedMLP
          text_dim: 24
          embed_dim: ${constants.embed_dim}
          act_layer:
            _target_: torch.nn.GELU
            _partial_: true
            approximate: tanh
          use_bias: false
      ar_image_model:
        _target_: l3m.model.meta_models.MetaModel
        preprocessor:
          _target_: flextok_ar.model.preprocessors.ARImageEmbedPreprocessor
          read_key: image_token_ids
          write_key: [input_embeddings, target_token_ids]
          inference_read_key: pred_image_token_ids
          token_grid_size: [16, 1]
          codebook_size: ${constants.codebook_size}
          embed_dim: ${constants.embed_dim}
          pos_embed_type: absolute
        trunk:
          _target_: l3m.model.trunks.transformer_decoder.TransformerDecoder
          read_key: input_embeddings
          write_key: output_embeddings
          encoder_output_key: text_embeddings
          self_attn_mask_read_key: text_embeddings_mask
          embed_dim: ${constants.embed_dim}
          num_blocks: 2
          mlp_ratio: 4
          use_bias: false
          post_trunk_norm: true
          norm_layer:
            _target_: l3m.model.layers.normalization.RMSNorm
            _partial_: true
            eps: 1e-5
          ffn_target:
            _target_: l3m.model.layers.ffn.SwiGLUFFN
            _partial_: true
            multiple_of: 32
          self_attn_target:
            _target_: l3m.model.layers.attention.EfficientAttention
            _partial_: true
            dim: ${constants.embed_dim}
            num_heads: ${constants.num_heads}
            qkv_bias: false
            is_causal: true
          cross_attn_target:
            _target_: flextok_ar.model.attention.GeneralizedAttentionWithMask
            _partial_: true
            dim: ${constants.embed_dim}
            encoder_dim: ${constants.embed_dim}
            num_heads: ${constants.num_heads}
            qkv_bias: false
            is_causal: false
        postprocessor:
          _target_: torch.nn.Identity
        head:
          _target_: l3m.model.heads.classifier.LinearClassifier
          read_key: output_embeddings
          write_key: logits
          in_features: ${constants.embed_dim}
          out_features: ${constants.codebook_size}
          use_bias: false
generation:
  model_type: ar_text_to_image_model
  sample: true
  temperature: 1.0
  top_k: 0
  top_p: 0.0
  cfg_factor: 3.0
  num_keep_tokens: 16
  num_samples: 1
  timesteps: 25
  tokenizer_cfg_factor: 7.5
  tokenizer_perform_norm_guidance: true
