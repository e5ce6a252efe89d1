"""torch's private names. Outside `bn_ext.compiler.inductor`, no other module imports one."""
