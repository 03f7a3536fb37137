#!/bin/bash
echo "## ran"
