model:
  meta_model:
    models:
      text_encoder:
        _target_: flextok_ar.model.text_encoder.T5EmbedderWithMLP
        t5_embedder:
          _target_: flextok_ar.model.text_encoder.T5Embedder
          hf_hub_path: null
          encoder_seqlen_max: null
          text_embeddings_mask_write_key: text_embeddings_mask
        mlp:
          _target_: flextok_ar.model.text_encoder.TextToEmbedMLP
          text_dim: 128
          embed_dim: 128
          act_layer:
            _target_: torch.nn.GELU
            _partial_: true
            approximate: tanh
          use_bias: false
      ar_image_model:
        _target_: l3m.model.meta_models.MetaModel
        preprocessor:
          _target_: flextok_ar.model.preprocessors.ARImageEmbedPreprocessor
          token_grid_size:
          - 16
          - 1
          codebook_size: 4096
          embed_dim: 128
          pos_embed_type: absolute
          num_classes: null
        trunk:
          _target_: l3m.model.trunks.transformer_decoder.TransformerDecoder
          embed_dim: 128
          num_blocks: 3
          use_bias: false
          post_trunk_norm: true
          norm_layer:
            _target_: torch.nn.RMSNorm
            _partial_: true
            eps: 1.0e-06
            elementwise_affine: true
          ffn_target:
            _target_: l3m.model.layers.ffn.SwiGLUFFN
            _partial_: true
            multiple_of: 1
          mlp_hidden_dim: 384
          act_layer:
            _target_: torch.nn.SiLU
            _partial_: true
          self_attn_mask_read_key: text_embeddings_mask
          self_attn_target:
            _target_: l3m.model.layers.attention.EfficientAttention
            _partial_: true
            dim: 128
            num_heads: 4
            is_causal: true
            qkv_bias: false
            qk_norm: null
            qk_scale: null
          cross_attn_target:
            _target_: flextok_ar.model.attention.GeneralizedAttentionWithMask
            _partial_: true
            dim: 128
            encoder_dim: 128
            num_heads: 4
            qkv_bias: false
            qk_norm: null
        head:
          _target_: l3m.model.heads.classifier.LinearClassifier
          in_features: 128
          out_features: 4096
          use_layernorm: false
          use_bias: false
