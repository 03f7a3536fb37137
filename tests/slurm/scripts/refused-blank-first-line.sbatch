
#!/bin/bash
echo "## ran"
