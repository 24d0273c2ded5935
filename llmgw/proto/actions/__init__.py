"""What an operator can change, each thing declared once.

An action's route, dry run, dialogs and plain command are derived from its declaration here. Its function is in
`control/actions`, in the file of the same name.
"""
