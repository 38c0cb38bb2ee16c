package firstboot

import (
	"errors"
	"fmt"
	"os"
	"path"

	"github.com/berth/berth/appliance/config"
)

// WriteFiles fills a new directory with a seed's files, for root alone.
func WriteFiles(dir string, files config.Files) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return fmt.Errorf("write the seed's files: %w", err)
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return fmt.Errorf("write the seed's files: %w", err)
	}
	defer root.Close()
	for name, content := range files {
		if err := errors.Join(root.MkdirAll(path.Dir(name), 0o700), root.WriteFile(name, content, 0o600)); err != nil {
			return fmt.Errorf("write %s: %w", path.Join(config.FilesDir, name), err)
		}
	}
	return nil
}
