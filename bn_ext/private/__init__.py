"""torch's private names. Outside `bn_ext.compiler`, no other module imports one."""
