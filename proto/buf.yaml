version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC, COMMENT_MESSAGE, COMMENT_ENUM]
  # These two files must keep the package and message names of gRPC's standard protocols.
  ignore: [ascend_store/v1/health.proto, ascend_store/v1/reflection.proto]
  except: [DIRECTORY_SAME_PACKAGE]
breaking:
  use: [FILE]
