"""The files of YOLOR's reference implementation, in the forms of its main and paper branches."""
