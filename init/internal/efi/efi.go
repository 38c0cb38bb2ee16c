//go:build linux

// Package efi reads what the firmware and systemd-boot say about this boot, and adds entries to the firmware's boot menu.
package efi

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf16"

	"github.com/google/uuid"
	"github.com/u-root/u-root/pkg/efivarfs"
)

const (
	loaderVendor   = "4a67b082-0a4c-41cf-b6c7-440b29bb8c4f"
	globalVendor   = "8be4df61-93ca-11d2-aa0d-00e098032b8c"
	berthVendor    = "6f1c2b7e-93a4-4d58-b0e6-2c8d5a17f4b9"
	securityVendor = "d719b2cb-3d3a-4596-a3bc-dad00e67656f"
)

// BootPartition returns the UUID of the ESP that the machine booted from, or "" if the loader did not say.
func BootPartition() string { return strings.ToLower(loaderText("LoaderDevicePartUUID")) }

// OnTrial reports whether the loader counted this boot, as it does for a kernel image that has not been kept.
func OnTrial() bool { return loaderText("LoaderBootCountPath") != "" }

// SecureBoot reports whether the firmware starts only signed programs.
func SecureBoot() bool { return bytes.Equal(value("SecureBoot", globalVendor), []byte{1}) }

// Signers returns the firmware's database of those who may sign such programs.
func Signers() []byte { return value("db", securityVendor) }

// attributes are those of a variable that lasts.
const attributes = efivarfs.AttributeNonVolatile | efivarfs.AttributeBootserviceAccess | efivarfs.AttributeRuntimeAccess

// Remember has the firmware keep a few bytes, whatever becomes of the disks.
func Remember(name string, data []byte) error {
	vars, err := efivarfs.New()
	if err != nil {
		return err
	}
	return vars.Set(variable(name, berthVendor), attributes, data)
}

// Recall returns what Remember was given, or nil.
func Recall(name string) []byte { return value(name, berthVendor) }

func loaderText(name string) string {
	return strings.TrimRight(string(utf16.Decode(words(value(name, loaderVendor)))), "\x00")
}

// value returns nil for a variable that cannot be read.
func value(name, vendor string) []byte {
	vars, err := efivarfs.New()
	if err != nil {
		return nil
	}
	_, data, _ := vars.Get(variable(name, vendor))
	return data
}

// Entry is an item of the firmware's boot menu.
type Entry struct {
	Title string
	// Partition, UUID, Start and Sectors describe the ESP.
	Partition      uint32
	UUID           uuid.UUID
	Start, Sectors uint64
	// Loader is the program's path in the ESP, with backslashes.
	Loader string
}

// BootFirst puts an entry at the head of the boot order. It replaces one with the same title, unless a free slot comes first.
func BootFirst(entry Entry) error {
	vars, err := efivarfs.New()
	if err != nil {
		return err
	}
	var number uint16
	slot := func() efivarfs.VariableDescriptor { return variable(fmt.Sprintf("Boot%04X", number), globalVendor) }
	for ; ; number++ {
		_, old, err := vars.Get(slot())
		if errors.Is(err, efivarfs.ErrVarNotExist) || len(old) > 6 && bytes.HasPrefix(old[6:], text(entry.Title)) {
			break
		}
		if err != nil {
			return fmt.Errorf("read the boot menu: %w", err)
		}
	}
	if err := vars.Set(slot(), attributes, entry.encode()); err != nil {
		return fmt.Errorf("add to the boot menu: %w", err)
	}
	_, old, err := vars.Get(variable("BootOrder", globalVendor))
	if err != nil && !errors.Is(err, efivarfs.ErrVarNotExist) {
		return fmt.Errorf("read the boot order: %w", err)
	}
	others := slices.DeleteFunc(words(old), func(n uint16) bool { return n == number })
	if err := vars.Set(variable("BootOrder", globalVendor), attributes, pack(number, others)); err != nil {
		return fmt.Errorf("change the boot order: %w", err)
	}
	return nil
}

// encode returns an EFI_LOAD_OPTION whose device path has a hard drive node, a file node and the end node.
func (e Entry) encode() []byte {
	const active, media, hardDrive, filePath, gpt = uint32(1), uint8(4), uint8(1), uint8(4), uint8(2)
	// The first three fields of a GUID are little-endian.
	guid := e.UUID
	slices.Reverse(guid[0:4])
	slices.Reverse(guid[4:6])
	slices.Reverse(guid[6:8])
	file := text(e.Loader)
	path := pack(
		media, hardDrive, uint16(42), e.Partition, e.Start, e.Sectors, guid, gpt, gpt,
		media, filePath, uint16(4+len(file)), file,
		uint8(0x7f), uint8(0xff), uint16(4))
	return pack(active, uint16(len(path)), text(e.Title), path)
}

func variable(name, vendor string) efivarfs.VariableDescriptor {
	return efivarfs.VariableDescriptor{Name: name, GUID: uuid.MustParse(vendor)}
}

func text(s string) []byte { return pack(utf16.Encode([]rune(s + "\x00"))) }

// pack joins values of fixed size, for which binary.Append cannot fail.
func pack(values ...any) []byte {
	var data []byte
	for _, value := range values {
		data, _ = binary.Append(data, binary.LittleEndian, value)
	}
	return data
}

func words(data []byte) []uint16 {
	all := make([]uint16, len(data)/2)
	_, _ = binary.Decode(data, binary.LittleEndian, all) // there are enough bytes
	return all
}
