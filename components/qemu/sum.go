//go:build linux

package qemu

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"sync"
)

// fileSum remembers the sha256 of a file until the file is replaced or changed.
type fileSum struct {
	mu     sync.Mutex
	hashed os.FileInfo
	sum    string
}

func (s *fileSum) of(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !os.SameFile(info, s.hashed) || !info.ModTime().Equal(s.hashed.ModTime()) {
		hash := sha256.New()
		if _, err := io.Copy(hash, file); err != nil {
			return "", err
		}
		s.hashed, s.sum = info, hex.EncodeToString(hash.Sum(nil))
	}
	return s.sum, nil
}
