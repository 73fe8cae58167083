version: v2
lint:
  use: [STANDARD]
  except:
    - PACKAGE_DIRECTORY_MATCH # the folder is the Python package
    - SERVICE_SUFFIX
    # A call and its streaming twin share their messages.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - DIRECTORY_SAME_PACKAGE
  ignore_only:
    PACKAGE_VERSION_SUFFIX: [lorafleet_proto/shard.proto] # private
