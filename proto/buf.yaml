version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC, COMMENT_MESSAGE, COMMENT_ENUM]
  # These two have gRPC's packages and names.
  ignore: [ascend_store/v1/health.proto, ascend_store/v1/reflection.proto]
  except: [DIRECTORY_SAME_PACKAGE]
breaking:
  use: [FILE]
