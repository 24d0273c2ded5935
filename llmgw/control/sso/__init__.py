"""Single sign-on: whom the issuer's claims let in, as what, and for how long."""
